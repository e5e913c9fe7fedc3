#!/bin/bash
# Times the Hopper tiles on this GPU, which takes about two minutes, and fits the tile costs to those timings. It
# rewrites tools/tile_timings.csv.gz and src/gemm/sm90/tuning/tile_cost.hpp. BUILD is a CMake build with the tests.
set -euo pipefail
[[ -x ${1:-}/tile_sweep ]] || { echo "usage: $0 BUILD, a folder that holds tile_sweep" >&2 && exit 2; }
tools=$(dirname "$0")
timings=$(mktemp)
trap 'rm -f "$timings"' EXIT

# Llama-70B's layers, and then those of smaller models, whole and in shards.
large=8192x8192,10240x8192,57344x8192,8192x28672,4096x4096
small=1024x4096,14336x4096,3584x3584,18944x3584,3584x18944,4736x3584,512x3584,2304x768,768x3072,4096x1792
small+=,11008x4096,64x3584
shards=7168x4096,4096x7168,2048x4096,3584x2368,9472x3584,896x3584,3072x768,4096x512,5120x5120,13824x5120
{
  "$1/tile_sweep" fp6,fp8,fp6-a8,fp8-sparse $large,6144x4096,28672x4096,4096x14336 \
    1,16,32,64,128,256,512,1024,2048,4096
  "$1/tile_sweep" fp8-gemm,fp8-fast-gemm $large 1,16,32,64,128,256,512,1024,2048,4096,8192
  "$1/tile_sweep" e2m1,fp8-a16,fp8-fast,fp8-sparse-fast $large,14336x4096,3584x3584 1,16,64,128,256,512,1024,2048
  "$1/tile_sweep" fp8-sparse-fast-gemm,fp8-sparse-act-fast-gemm 8192x8192,4096x4096 16,32,64,128,256,512,1024,2048,4096
  "$1/tile_sweep" fp8-sparse-act,fp8-sparse-act-fast $large,4096x14336,3584x18944 384,512,768,1024,2048
  "$1/tile_sweep" fp6,fp8,fp6-a8 $small 4,24,48,80,160,300,700,1000
  "$1/tile_sweep" fp6,fp8,fp8-sparse $shards 1,12,32,64,100,200,400,1500
} >"$timings"
gzip -9n <"$timings" >"$tools/tile_timings.csv.gz"
"$1/fit_tile_costs" "$tools/../src/gemm/sm90/tuning/tile_cost.hpp" <"$timings"
