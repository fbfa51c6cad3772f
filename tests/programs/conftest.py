def pytest_addoption(parser):
    parser.addoption(
        "--programs",
        default="0:15",
        metavar="START:STOP",
        help="the seeds of the programs that tests/programs checks",
    )


def pytest_generate_tests(metafunc):
    if "fresh_seed" in metafunc.fixturenames:
        start, stop = map(int, metafunc.config.getoption("programs").split(":"))
        metafunc.parametrize("fresh_seed", range(start, stop))
