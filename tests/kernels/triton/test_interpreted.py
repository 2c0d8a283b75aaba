from .isolation import run_checks


def test_kernels_are_right_in_the_interpreter(pytestconfig):
    run_checks("interpreted_checks.py", pytestconfig, TRITON_INTERPRET="1")
