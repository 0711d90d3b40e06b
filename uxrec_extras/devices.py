"""Checks for an unusable GPU and for too little memory, and the allocator's settings."""

import ctypes
import os
import platform
import re
import shutil
import subprocess

import torch

MALLOPT_SETTINGS = {
    "M_MMAP_MAX": (-4, 0),
    "M_TRIM_THRESHOLD": (-1, -1),
    "M_MXFAST": (1, 0),
}  # see mallopt(3)


def keep_freed_memory() -> None:
    """Stop glibc from returning freed blocks to the OS, as each CPU step would fault them in again.

    This lasts for the whole process, so only a command's `main` calls it.
    """
    if platform.libc_ver()[0] == "glibc":
        for setting, value in MALLOPT_SETTINGS.values():
            ctypes.CDLL(None).mallopt(setting, value)


def diagnose_gpu() -> str:
    """Return why an installed NVIDIA card is unusable, and the remedy; otherwise ""."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or torch.version.hip:
        return ""
    if torch.cuda.is_available():
        major, minor = torch.cuda.get_device_capability()
        architectures = [
            int(n) for name in torch.cuda.get_arch_list() for n in re.findall(r"\d+", name)
        ]
        if architectures and 10 * major + minor < min(architectures):
            return (
                f"this torch has no kernels for the {torch.cuda.get_device_name()}, or any card "
                "older than Turing. Use uxrec 0.3.0 with the cu126 build of torch 2.14"
            )
    elif torch.version.cuda and torch.cuda.device_count():
        return f"the GPU's driver is too old for CUDA {torch.version.cuda}. Install a newer driver"
    elif not torch.version.cuda and has_nvidia_gpu():
        return "there is a GPU, but torch is a CPU build. Install a CUDA build from pytorch.org"
    return ""


def has_nvidia_gpu() -> bool:
    if not (program := shutil.which("nvidia-smi")):
        return False
    try:
        return b"GPU 0" in subprocess.run([program, "-L"], capture_output=True, timeout=20).stdout
    except OSError, subprocess.TimeoutExpired:
        return False


def check_gpu(device: str) -> None:
    """Raise if a GPU is installed but unusable: falling back to the CPU would cost hours."""
    if (device == "auto" or device.startswith("cuda")) and (diagnosis := diagnose_gpu()):
        raise OSError(f"{diagnosis}, or add --device cpu to continue without the GPU")


def check_memory(device: torch.device, id_count: int, width: int) -> None:
    """Each ID needs four fp32 vectors: its own, its gradient, and Adam's two moments."""
    if device.type == "cuda":
        memory_bytes = torch.cuda.get_device_properties(device).total_memory
    elif hasattr(os, "sysconf"):
        memory_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    else:
        return
    if id_count > (limit := memory_bytes // 2 // (4 * 4 * width)):
        raise OSError(
            f"{id_count} users and items do not fit in half of this device's memory, which holds "
            f"{limit}: raise --min-reviews"
        )
