"""The instructions of this processor that decide how fast int8 and bf16 are."""

_WANTED = "avx2 avx512f avx512_vnni avx_vnni avx512_bf16 amx_int8 amx_bf16 asimddp i8mm bf16"


def instructions():
    with open("/proc/cpuinfo") as facts:  # noqa: PTH123 (pathlib would add to start-up)
        words = set(facts.read().split())
    return [each for each in _WANTED.split() if each in words]


def has_vnni():
    return any("vnni" in each for each in instructions())
