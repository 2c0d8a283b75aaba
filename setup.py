"""Builds the extension modules with ninja. They do not link against torch, so any version works.

FASTCNN_BUILD         the modules to build: "cpu", "cuda", both or "none" (default: all that can be)
FASTCNN_BUILD_ISAS    the instruction sets of the CPU kernels, such as "avx2,baseline", or "native"
TORCH_CUDA_ARCH_LIST  the GPU architectures, such as "8.0;9.0+PTX"
CXX, CXXFLAGS, LDFLAGS, NVCC_APPEND_FLAGS and MAX_JOBS have their usual meanings.
"""

import importlib.metadata
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import ninja
import pybind11
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

AVX2 = ["-mavx2", "-mfma", "-mbmi2"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
# Oldest first. The linker keeps the first copy of a template that several objects instantiate,
# so this order keeps newer instructions out of the std:: code that older kernels call.
ISA_FLAGS = {
    "x86_64": {"baseline": [], "avx2": AVX2, "avx512": AVX512},
    "aarch64": {"neon": []},
    "arm64": {"neon": []},
}.get(platform.machine(), {"baseline": []})

# Every other source under csrc/cpu is compiled once per instruction set.
COMPILED_ONCE = ("module.cpp", "runtime.cpp")

CXX = shlex.split(os.environ.get("CXX") or "c++")
# Each compiler's version macros and minimum version. The order matters: a compiler also defines
# the macros of the entries after it.
COMPILERS = {
    "nvcc": (("__CUDACC_VER_MAJOR__", "__CUDACC_VER_MINOR__"), (12, 6)),
    "Clang": (("__clang_major__",), (14,)),
    "GCC": (("__GNUC__",), (11,)),
}

MIN_ARCHITECTURE = (7, 5)
# The names that torch accepts in TORCH_CUDA_ARCH_LIST.
ARCHITECTURE_NAMES = {
    "Kepler": "3.5",
    "Kepler+Tesla": "3.7",
    "Maxwell": "5.0",
    "Maxwell+Tegra": "5.3",
    "Pascal": "6.0",
    "Volta": "7.0",
    "Volta+Tegra": "7.2",
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ampere+Tegra": "8.7",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 10.3 12.0 12.1+PTX",
    "Blackwell+Tegra": "11.0",
    "Rubin": "10.7+PTX",
}

MACOS = sys.platform == "darwin"
PYTHON_INCLUDES = [pybind11.get_include(), sysconfig.get_path("include")]


def read_list_variable(variable: str, default: str = "") -> list[str]:
    return re.findall(r"[^,;\s]+", os.environ.get(variable) or default)


def read_choices(variable: str, choices: list[str]) -> list[str]:
    """The names that an environment variable lists, in the order of `choices`."""
    names = read_list_variable(variable)
    if unknown := [name for name in names if name not in choices]:
        sys.exit(f"{variable} has {', '.join(unknown)}; choose from {', '.join(choices)}")
    return [name for name in choices if name in names]


def find_files(directory: str, *patterns: str) -> list[str]:
    return sorted(str(path) for pattern in patterns for path in Path(directory).rglob(pattern))


def format_command(*words: str) -> str:
    return ninja.escape(shlex.join(words))


def find_native_isa() -> str:
    """The newest instruction set whose flags this machine's processor implies."""
    if len(ISA_FLAGS) == 1:
        return next(iter(ISA_FLAGS))
    command = [*CXX, "-march=native", "-xc++", "-dM", "-E", os.devnull]
    macros = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return [
        isa
        for isa, flags in ISA_FLAGS.items()
        if all(f"__{flag.removeprefix('-m').upper()}__" in macros for flag in flags)
    ][-1]


def write_cpu_rules(writer: ninja.Writer, sources: list[str], directory: Path, module: str) -> None:
    # The threads are those of the OpenMP library that torch has loaded, whatever the compiler.
    link_flags = ["-undefined", "dynamic_lookup"] if MACOS else ["-lgomp"]
    flags = ["-std=c++20", "-O3", "-DNDEBUG", "-fPIC", "-fvisibility=hidden", "-Wall"]
    flags += ["-fopenmp-simd", "-ffp-contract=fast", "-fno-math-errno", "-fno-strict-aliasing"]
    flags += ["-Icsrc/cpu", *shlex.split(os.environ.get("CXXFLAGS", ""))]
    link_flags = [*link_flags, *shlex.split(os.environ.get("LDFLAGS", ""))]
    compile_command = format_command(*CXX, *flags) + " $flags -MMD -MF $out.d -c $in -o $out"
    writer.rule("compile", compile_command, "C++ $out", depfile="$out.d", deps="gcc")
    writer.rule(
        "link",
        f"{format_command(*CXX)} -shared $in -o $out {format_command(*link_flags)}",
        "Link $out",
    )

    isas = read_choices("FASTCNN_BUILD_ISAS", [*ISA_FLAGS, "native"]) or list(ISA_FLAGS)
    isas = [
        isa for isa in ISA_FLAGS if isa in isas or ("native" in isas and isa == find_native_isa())
    ]
    shared = [source for source in sources if Path(source).name in COMPILED_ONCE]
    kernels = [source for source in sources if source not in shared]
    shared_flags = [f"-isystem{include}" for include in PYTHON_INCLUDES]
    shared_flags += ["-O2", "-DFASTCNN_EACH_ISA(X)=" + " ".join(f"X({isa})" for isa in isas[::-1])]
    groups = [("shared", shared, shared_flags)]
    groups += [(isa, kernels, [f"-DFASTCNN_ISA={isa}", *ISA_FLAGS[isa]]) for isa in isas]
    objects = []
    for name, group, group_flags in groups:
        for source in group:
            target = str(directory / name / f"{source}.o")
            objects += writer.build(
                target, "compile", source, variables={"flags": format_command(*group_flags)}
            )
    writer.build(module, "link", objects)


def get_architecture_flags() -> list[str]:
    """nvcc's flags for the entries of TORCH_CUDA_ARCH_LIST that the kernels support."""
    flags = []
    for entry in read_list_variable("TORCH_CUDA_ARCH_LIST", "7.5;8.0;9.0+PTX"):
        if entry == "native":
            flags.append("-arch=native")
            continue
        name = entry.removesuffix("+PTX")
        versions = ARCHITECTURE_NAMES.get(name, name) + entry[len(name) :]
        for version in versions.split():
            match = re.fullmatch(r"(\d+)\.(\d)([af]?)(\+PTX)*", version)
            if match is None:
                sys.exit(
                    f"TORCH_CUDA_ARCH_LIST has {entry}; expected a version such as 9.0 or 9.0+PTX, "
                    f"native, or one of {', '.join(ARCHITECTURE_NAMES)}"
                )
            if (int(match[1]), int(match[2])) >= MIN_ARCHITECTURE:
                number = "".join(match.group(1, 2, 3))
                targets = ["sm", "compute"] if match[4] else ["sm"]
                flags += [f"-gencode=arch=compute_{number},code={to}_{number}" for to in targets]
    return list(dict.fromkeys(flags))


def find_nvcc() -> list[str]:
    """The command for the nvcc on the PATH, or else for the one that build_backend.py requests."""
    if shutil.which("nvcc") is None:
        for package in importlib.metadata.distributions(name="nvidia-cuda-nvcc"):
            for file in package.files or ():
                if file.match("bin/nvcc"):
                    program = Path(file.locate())
                    return [str(program), f"-L{program.parents[1] / 'lib'}"]
    return ["nvcc"]


def write_cuda_rules(
    writer: ninja.Writer, sources: list[str], directory: Path, module: str
) -> None:
    nvcc = [*find_nvcc(), *get_architecture_flags()]
    flags = ["-std=c++17", "-O3", "--expt-relaxed-constexpr", "-Icsrc/cuda"]
    flags += ["-Xcompiler=-fPIC,-fvisibility=hidden", *(f"-I{path}" for path in PYTHON_INCLUDES)]
    compile_command = format_command(*nvcc, *flags) + " -MMD -MF $out.d -c $in -o $out"
    writer.rule("compile", compile_command, "CUDA $out", depfile="$out.d", deps="gcc")
    link = format_command(*nvcc, "-shared", "--cudart=static") + " $in -o $out"
    writer.rule("link", link, "Link $out")
    objects = []
    for source in sources:
        objects += writer.build(str(directory / f"{source}.o"), "compile", source)
    writer.build(module, "link", objects)


WRITERS = {"fastcnn._cpu": write_cpu_rules, "fastcnn._cuda": write_cuda_rules}
# Launches the kernels of both. It is built with the compiler of the first of them.
EXECUTOR = "fastcnn._executor"


class BuildWithNinja(build_ext):
    def build_extensions(self) -> None:
        # A wheel includes everything in `build_lib`, so delete the modules of earlier builds.
        for name in (*WRITERS, EXECUTOR):
            Path(self.build_lib, self.get_ext_filename(name)).unlink(missing_ok=True)
        super().build_extensions()

    def build_extension(self, ext: Extension) -> None:
        # Not `build_temp`, which pip recreates for each editable install.
        directory = Path("build", f"ninja-{sys.implementation.cache_tag}", ext.name)
        directory.mkdir(parents=True, exist_ok=True)
        script, module = directory / "build.ninja", str(directory / "module.so")
        with script.open("w") as file:
            writer = ninja.Writer(file, width=sys.maxsize)
            writer.variable("builddir", str(directory))
            write = WRITERS.get(ext.name) or WRITERS[self.extensions[0].name]
            write(writer, ext.sources, directory, module)
        program = shutil.which("ninja") or str(Path(ninja.BIN_DIR, "ninja"))
        self.spawn(
            [program, "-f", str(script), *(f"-j{jobs}" for jobs in read_list_variable("MAX_JOBS"))]
        )
        destination = Path(self.get_ext_fullpath(ext.name))
        destination.parent.mkdir(parents=True, exist_ok=True)
        self.copy_file(module, str(destination))


def get_compiler_error(compiler: list[str], *options: str) -> str | None:
    """Returns why `compiler` is unsupported, or None. The probe uses neither our sources nor the
    user's flags, so an error in those fails the build instead of silently dropping a backend."""
    if os.name != "posix":
        return "the kernels are for Linux and macOS"
    if shutil.which(compiler[0]) is None:
        return f"{compiler[0]} is not on the PATH"
    probe = subprocess.run([*compiler, *options, "-E", os.devnull], capture_output=True, text=True)
    if probe.returncode:
        return f"{shlex.join(compiler)} fails on an empty file: {probe.stderr.strip()}"
    macros = dict(re.findall(r"^#define (\w+) (\d+)$", probe.stdout, re.MULTILINE))
    for kind, (names, oldest) in COMPILERS.items():
        if version := tuple(int(macros[name]) for name in names if name in macros):
            actual, required = (".".join(map(str, numbers)) for numbers in (version, oldest))
            return f"{kind} {actual} is older than {required}" if version < oldest else None
    return f"{shlex.join(compiler)} is not one of {', '.join(COMPILERS)}"


def get_cuda_error() -> str | None:
    """Returns why a supported nvcc cannot build the CUDA module, or None."""
    if not get_architecture_flags():
        minimum = ".".join(map(str, MIN_ARCHITECTURE))
        return f"TORCH_CUDA_ARCH_LIST has no architecture of {minimum} or later"
    nvcc = find_nvcc()
    if nvcc != ["nvcc"]:  # The user did not choose it, and its headers may conflict with glibc's.
        arguments = [*nvcc, "-x=cu", "-c", os.devnull, "-o", os.devnull]
        probe = subprocess.run(arguments, capture_output=True, text=True)
        if probe.returncode:
            return f"{nvcc[0]} fails on an empty file: {probe.stderr.strip()}"
    return None


def list_extensions() -> list[Extension]:
    # nvcc's probe also fails if it has no host compiler that it supports.
    probes = {"cpu": (CXX, "-xc++", "-dM"), "cuda": (find_nvcc(), "-x=cu", "-Xcompiler=-dM")}
    requested = read_choices("FASTCNN_BUILD", [*probes, "none"])
    extensions = []
    for name, probe in probes.items():
        if requested and name not in requested:
            continue
        error = get_compiler_error(*probe) or (get_cuda_error() if name == "cuda" else None)
        if error is None:
            extensions.append(
                Extension(f"fastcnn._{name}", find_files(f"csrc/{name}", "*.cu", "*.cpp"))
            )
        elif requested:
            sys.exit(f"FASTCNN_BUILD asks for {name}, but {error}")
        else:
            print(f"fastcnn is built without its {name} backend: {error}", file=sys.stderr)
    if extensions:
        extensions.append(Extension(EXECUTOR, find_files("csrc/executor", "*.cpp")))
    return extensions


def list_packages() -> list[str]:
    # Triton has a top-level `triton_kernels` of its own, so ours is installed inside fastcnn.
    kernels = find_packages(include=["triton_kernels*"])
    others = find_packages(include=["fastcnn*"], exclude=["fastcnn.triton_kernels*"])
    return [*others, *(f"fastcnn.{name}" for name in kernels)]


setup(
    packages=list_packages(),
    package_dir={"fastcnn": "fastcnn", "fastcnn.triton_kernels": "triton_kernels"},
    package_data={"fastcnn": ["py.typed"], "fastcnn.data": ["sample/*"]},
    include_package_data=False,
    ext_modules=list_extensions(),
    cmdclass={"build_ext": BuildWithNinja},
)
