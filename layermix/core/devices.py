"""Choosing a device, and its precision."""

import torch

from layermix.core.errors import InputError


def best_device(device: str | torch.device | None = None) -> torch.device:
    """`device`, else the accelerator if there is one, else the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    try:
        chosen = torch.device(device or accelerator or "cpu")
    except RuntimeError as error:
        raise InputError(f"{device} is not a device. Use cpu, cuda, cuda:1 or mps.") from error
    if chosen.type not in ("cpu", accelerator and accelerator.type):
        raise InputError(f"This machine has no {chosen.type} device. Use cpu, or leave it out.")
    return chosen


def fastest_dtype(device: torch.device) -> str:
    """A half-precision type where the hardware has one; emulated, it is ten times slower."""
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return "bfloat16" if major >= 8 else "float16" if major == 7 else "float32"
    if device.type == "cpu":
        features = torch.cpu.get_capabilities()
        native = any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "sve_bf16"))
        return "bfloat16" if native else "float32"
    return "bfloat16"
