"""`hemibit info`."""

from hemibit.console import options
from hemibit.console.output import print_json, print_text
from hemibit.measure import inventory


def info(as_json: options.Json = False) -> None:
    """Show versions, devices, and the kernels in use."""
    versions, devices = inventory.versions(), inventory.devices()
    if as_json:
        print_json({"versions": versions, "sample_layer": inventory.SAMPLE_LAYER, "devices": devices})
        return

    for package, label in (("hemibit", "hemibit"), ("torch", "PyTorch")):
        cuda = versions[f"{package}_cuda"]
        _field(label, f"{versions[package]}, {f'built with CUDA {cuda}' if cuda else 'a CPU-only build'}")
    for package, label in (("python", "Python"), ("transformers", "transformers"), ("triton", "Triton")):
        _field(label, versions[package] or "not installed")
    for device in devices:
        print_text()
        _field(device.device, device.name)
        if device.kernels is None:
            _field("  not usable", str(device.why_not_faster))
            continue
        _field("  kernels", f"{device.kernels}; {device.why_not_faster or 'the fastest that hemibit has'}")
        for m, kernel in device.kernel_by_tokens.items():
            _field(f"  M = {m}", f"{kernel} ({inventory.SAMPLE_LAYER})")


def _field(label: str, text: str) -> None:
    print_text(text, label=label.ljust(14))
