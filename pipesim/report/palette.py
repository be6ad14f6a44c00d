"""The colours of pictures and pages.

The hues are from Okabe and Ito's and Paul Tol's palettes for colour-blind readers.
"""

INK = "#1c2430"
MUTED = "#5b6675"
GRID = "#e2e6ec"
GREY = "#aab2bd"
PALE = "#cdd6e1"

BLUE = "#0072b2"
ORANGE = "#e69f00"
GREEN = "#009e73"
PINK = "#cc79a7"
SKY = "#56b4e9"
RED = "#d55e00"
INDIGO = "#332288"
SAND = "#ddcc77"
WINE = "#882255"
OLIVE = "#999933"

# What a page with a dark theme shows in place of colours that would sink into it, or glare.
ON_DARK = {INDIGO: "#7a6ce0", WINE: "#b8437c", MUTED: "#8792a1", PALE: "#485465"}

SERIES = (BLUE, ORANGE, GREEN, PINK, SKY, RED, INDIGO, MUTED)

TIME_PARTS = {
    "compute": PALE,
    "recomputation": INDIGO,
    "host": RED,
    "fill_and_drain": ORANGE,
    "imbalance": WINE,
    "uneven_microbatches": OLIVE,
    "pipeline_traffic": BLUE,
    "tensor_traffic": SKY,
    "context_traffic": SAND,
    "expert_traffic": GREEN,
    "data_traffic": PINK,
    "optimizer": MUTED,
}
MEMORY_PARTS = {  # from the bottom of a bar up; parts that are not named here are GREY
    "weights": INDIGO,
    "gradients": BLUE,
    "optimizer": SKY,
    "activations": ORANGE,
    "logits": WINE,
    "workspace": GREEN,
    "buffers": PINK,
    "overhead": PALE,
}


def tint(colour: str, whiteness: float) -> str:
    mixed = (round(value + (255 - value) * whiteness) for value in bytes.fromhex(colour[1:]))
    return f"#{bytes(mixed).hex()}"


def ink_on(colour: str) -> str:
    """The colour of text that reads well on this one."""
    red, green, blue = bytes.fromhex(colour[1:])
    return INK if 0.299 * red + 0.587 * green + 0.114 * blue > 128 else "#ffffff"
