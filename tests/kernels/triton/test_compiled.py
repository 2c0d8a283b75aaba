from .isolation import run_checks


def test_kernels_compile_well_for_a_gpu(pytestconfig, tmp_path):
    environment = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    environment["TRITON_DISABLE_LINE_INFO"] = "1"  # Source lines only lengthen the compilation.
    run_checks("compiled_checks.py", pytestconfig, **environment)
