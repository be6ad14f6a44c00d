"""The colours of pictures and pages.

The hues are from Okabe and Ito's and Paul Tol's palettes for colour-blind readers.
"""

INK = "#1c2430"
MUTED = "#5b6675"
GRID = "#e2e6ec"
GREY = "#aab2bd"

BLUE = "#0072b2"
ORANGE = "#e69f00"
GREEN = "#009e73"
PINK = "#cc79a7"
SKY = "#56b4e9"
RED = "#d55e00"
INDIGO = "#332288"
SAND = "#ddcc77"
WINE = "#882255"

SERIES = (BLUE, ORANGE, GREEN, PINK, SKY, RED, INDIGO, MUTED)
