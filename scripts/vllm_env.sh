#!/usr/bin/env bash
# usage: scripts/vllm_env.sh PYTHON FOLDER
# Makes FOLDER an environment in which vLLM runs on an x86 CPU with AVX2. It borrows hemibit, PyTorch and
# transformers from PYTHON's environment, and leaves that one unchanged. vLLM has no CPU wheel, so its Python code
# comes from the CUDA wheel, and the few CPU operators that the tests need are compiled from its source archive.
# FOLDER/newest gets the newest vLLM, for PYTHONPATH. That one runs on the same PyTorch, and has no operators.
set -euo pipefail
base=${1:?expected PYTHON FOLDER}
folder=$(realpath -m "${2:?expected PYTHON FOLDER}")
version=0.26.0
newest=(vllm==0.36.0 'transformers==5.18.*' 'huggingface_hub==2.8.*' compressed-tensors==0.20.1 meteorjson oss-harmony)
python=$folder/bin/python
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

path_of() { "$1" -c 'import sys, sysconfig; print(sysconfig.get_path(sys.argv[1]))' "$2"; }
pip_install() { "$python" -m pip install --quiet --no-compile --no-warn-conflicts "$@"; }

"$base" -m venv --without-pip "$folder"
packages=$(path_of "$python" purelib)
echo "import site; site.addsitedir('$(path_of "$base" purelib)')" >"$packages/borrowed.pth"
torch=$("$python" -c 'import importlib.util; print(*importlib.util.find_spec("torch").submodule_search_locations)')
"$python" -m pip freeze | grep -E '^(torch|transformers)==' >"$scratch/keep.txt"

# pip runs the archive's setup.py, which needs these tools, and which would otherwise look for CUDA.
pip_install 'setuptools>=77.0.3,<81' setuptools-scm setuptools-rust wheel
VLLM_TARGET_DEVICE=empty VLLM_VERSION_OVERRIDE=$version "$python" -m pip download --quiet --no-deps \
  --no-binary vllm --no-build-isolation --dest "$scratch" "vllm==$version"
tar --directory "$scratch" --strip-components 1 -xf "$scratch/vllm-$version.tar.gz"

# The packages download while the compiler works.
{
  pip_install --constraint "$scratch/keep.txt" --requirement "$scratch/requirements/common.txt" torchvision numba
  pip_install --no-deps --only-binary vllm "vllm==$version"
  pip_install --no-deps --only-binary vllm --target "$folder/newest" "${newest[@]}"
} &
installing=$!

cd "$scratch/csrc/cpu"
# Attention is compiled for heads of 64 alone, and without the integer GEMMs, whose oneDNN the archive lacks.
sed -i -E -e 's/^HEAD_DIMS_32 = .*/HEAD_DIMS_32 = [64]/' -e 's/^(HEAD_DIMS_16|ISA_FOR_FP8) = .*/\1 = []/' \
  generate_cpu_attn_dispatch.py
"$python" generate_cpu_attn_dispatch.py
sed -i '\|^ *// Quantization$|,+1 s/defined(__AVX2__)/0/' torch_bindings.cpp
compile=(g++ -std=c++20 -O1 -w -fPIC -fopenmp -mavx2 -mf16c -I.. -I"$(path_of "$python" include)"
  -I"$torch/include" -I"$torch/include/torch/csrc/api/include"
  -DVLLM_CPU_EXTENSION -DVLLM_NUMA_DISABLED -DTORCH_EXTENSION_NAME=_C -DPy_LIMITED_API=3)
# Every file includes PyTorch's headers, which take longer than its own code, so they are precompiled.
echo '#include <torch/all.h>' >pytorch.hpp
"${compile[@]}" pytorch.hpp
xargs --max-args 1 --max-procs "$(nproc)" "${compile[@]}" -include pytorch.hpp -c <<<'
  cpu_attn.cpp torch_bindings.cpp sgl-kernels/fla.cpp mla_decode.cpp activation.cpp layernorm.cpp pos_encoding.cpp
  spec_decode_utils.cpp utils.cpp ../moe/dynamic_4bit_int_moe_cpu.cpp'

wait $installing
g++ -shared -fopenmp ./*.o -L"$torch/lib" -ltorch -ltorch_cpu -lc10 -o "$packages/vllm/_C.abi3.so"
# vLLM imports one of three names, by the CPU's instruction set, and takes its platform from its version.
ln -sf _C.abi3.so "$packages/vllm/_C_AVX2.abi3.so"
ln -sf _C.abi3.so "$packages/vllm/_C_AVX512.abi3.so"
sed -i "s/^Version: $version\$/Version: $version+cpu/" "$packages/vllm-$version.dist-info/METADATA"
"$python" -c 'import torch, vllm._custom_ops; torch.ops._C.cpu_attention_with_kv_cache'
