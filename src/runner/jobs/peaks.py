"""The peak arithmetic of GPUs, for MFU. A card that is not listed gets no MFU."""

import re

# Dense TFLOP/s in 16 bits, by the whole name: a 3090 Ti is no 3090, nor an A40-8Q an A40.
# They are the data sheets' figures. Those marked T or L are as torchtitan or Lightning quote them.
PEAKS = {
    r"GB[23]00": 2500,  # T
    r"B200|B300( SXM6 AC)?": 2250,  # T
    r"H200|GH200( \d+GB| 144G HBM3e)?": 989,  # T
    r"H100( 80GB HBM3| SXM5?( 80GB)?)?": 989,
    r"H[12]00 NVL": 835,
    r"H100 PCIe": 756,
    r"H20": 148,  # T, from the press: its maker has published no sheet
    r"A100( (SXM4|PCIE) [48]0GB| 80GB PCIe)?": 312,
    r"A40": 150,
    r"RTX A6000": 155,  # T
    r"L40S": 362,
    r"L40": 181,  # L
    r"L4": 121,
    r"RTX 4090": 165,
    r"RTX 3090": 71,
    r"V100 SXM2 (16|32)GB": 125,
    r"V100 PCIE (16|32)GB": 112,  # L
    r"T4": 65,  # L
    r"MI355X": 2500,  # T
    r"MI3(00|25)X( OAM)?": 1307,  # T gives both the same figure
    r"MI250X": 191.5,  # T; torch sees each half of the card as a GPU
}
_BRANDS = {"NVIDIA", "GeForce", "Tesla", "AMD", "Instinct"}


def peak_flops(card: str) -> float | None:
    name = " ".join(word for word in re.split(r"[ -]+", card) if word not in _BRANDS)
    return next((peak * 1e12 for each, peak in PEAKS.items() if re.fullmatch(each, name)), None)
