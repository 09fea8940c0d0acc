"""A GPU that computes nothing, under a CUDA 13 build of torch.

Dispatch, the choice of kernels, the caching allocator and the compiler are torch's own. Values, times, the CUDA
context and NCCL are not there, and the ranks after the first are torch's fake process group.
"""

import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent
_LAUNCHES = re.compile("LaunchKernel|[Gg]emm|cublasLtMatmul$")


class Card(NamedTuple):
    name: str
    capability: int
    mib: int


T4, RTX_4090, H100 = Card("T4", 75, 14_900), Card("24 GB", 89, 24_080), Card("H100", 90, 81_000)


def build(python, folder):
    """Compiles the two libraries for the torch of `python`. Returns the environment that puts them in CUDA's place."""
    script = "import importlib.util; print(importlib.util.find_spec('torch').origin)"
    packages = Path(subprocess.check_output([python, "-c", script], text=True).strip()).parents[1]
    headers = [packages / "nvidia/cu13/include", packages / "triton/backends/nvidia/include"]
    libraries = [packages / f"torch/lib/lib{name}.so" for name in ("torch_cuda", "c10_cuda", "torch_python")]
    imported = subprocess.check_output(["nm", "--dynamic", "--undefined-only", *libraries], text=True)
    runtime = set(re.findall(r" ((?:cuda|cublas)[A-Z]\w+|__cuda\w*(?:Kernel|CallConfiguration))\b", imported))
    driver = set(re.findall(r"\bcu[A-Z]\w+", (headers[0] / "cuda.h").read_text()))

    def compile_library(name, source, functions):
        """Whatever the source leaves out succeeds and does nothing, except that a launch is counted."""
        defaults = [
            f"__attribute__((weak)) int {each}() {{ null_launches += {int(bool(_LAUNCHES.search(each)))}; return 0; }}"
            for each in sorted(functions)
        ]
        (stubs := folder / f"{source}.defaults.c").write_text("\n".join(["extern long null_launches;", *defaults]))
        options = ["-shared", "-fPIC", f"-Wl,-soname,{name}", *(f"-I{each}" for each in headers)]
        subprocess.run(["gcc", *options, HERE / source, stubs, "-o", folder / name], check=True)

    compile_library("libnull.so", "runtime.c", runtime - {"cudaGetErrorName", "cudaGetErrorString"})
    compile_library("libcuda.so.1", "driver.c", driver)
    (folder / "libcuda.so").symlink_to("libcuda.so.1")
    return {
        "LD_PRELOAD": str(folder / "libnull.so"),
        "LD_LIBRARY_PATH": str(folder),
        "TRITON_LIBCUDA_PATH": str(folder),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(HERE / "observer"), os.environ.get("PYTHONPATH")])),
        "CUDA_VISIBLE_DEVICES": None,
        "TORCH_CUDNN_SDPA_DEPRIORITIZED": "1",  # cuDNN would need a real device to choose its kernels.
    }


def machine(card, ranks, taken_mib=0):
    """Returns the environment of the first of `ranks` on such cards. As under torchrun, no other is started."""
    sizes = {"CAPABILITY": card.capability, "MIB": card.mib, "COUNT": ranks, "TAKEN_MIB": taken_mib}
    place = {"TORCHELASTIC_RUN_ID": 0, "RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    variables = {f"NULL_GPU_{name}": value for name, value in sizes.items()} | (place if ranks > 1 else {})
    return {name: str(value) for name, value in variables.items()}
