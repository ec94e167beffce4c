import pytest

from edgesched._spec.device_models import matches_model

MODELS = {
    "sxm": "NVIDIA A100-SXM4-80GB",
    "pcie": "NVIDIA A100 80GB PCIe",
    "small": "NVIDIA A100-PCIE-40GB",
    "slice": "NVIDIA A100-SXM4-80GB MIG 1g.10gb",
    "half": "NVIDIA A100-SXM4-80GB MIG 3g.40gb",
    "a10": "NVIDIA A10",
    "a10g": "NVIDIA A10G",
    "l4": "NVIDIA L4",
    "l40s": "NVIDIA L40S",
    "3080": "NVIDIA GeForce RTX 3080",
    "ti": "NVIDIA GeForce RTX 3080 Ti",
    "arc": "Intel(R) Arc(TM) A770 Graphics",
    "declared": "a100",
    "unnamed": "",
}


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [
        ("A100", "sxm pcie small declared"),
        (" a100-80gb ", "sxm pcie"),
        ("A100 40GB", "small"),
        ("NVIDIA A100-SXM4-80GB", "sxm"),
        ("NVIDIA A100-SXM4-80GB MIG 1g.10gb", "slice"),
        ("1G.10GB", "slice"),
        ("a100 mig", "slice half"),
        ("A10", "a10"),
        ("l4", "l4"),
        ("L40", ""),
        ("L4 | a10g", "a10g l4"),
        ("rtx_3080", "3080"),
        ("RTX3080", "3080"),
        ("3080ti", "ti"),
        ("geforce", "3080 ti"),
        ("Intel Arc A770", "arc"),
        ("100", ""),
        ("|-", ""),
    ],
)
def test_a_model_is_named_by_whole_words(wanted, expected):
    assert [key for key, model in MODELS.items() if matches_model(wanted, model)] == expected.split()
