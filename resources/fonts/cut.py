"""Cut matplotlib's DejaVu Sans down to the characters that most figures need."""

from pathlib import Path

import matplotlib
from fontTools import subset
from fontTools.ttLib import TTFont

FAMILY = "DejaVu Sans Latin"
CHARACTERS = [*range(0x20, 0x7F), *range(0xA0, 0x100), 0x2026, 0x2212]

for source in ("DejaVuSans.ttf", "DejaVuSans-Bold.ttf", "DejaVuSans-Oblique.ttf"):
    font = TTFont(Path(matplotlib.get_data_path(), "fonts/ttf", source), recalcTimestamp=False)
    options = subset.Options(name_IDs=["*"], legacy_kern=True, glyph_names=True)
    options.drop_tables += ["FFTM", "MATH"]
    (cutter := subset.Subsetter(options)).populate(unicodes=CHARACTERS)
    cutter.subset(font)
    for name in font["name"].names:
        if name.nameID in (1, 3, 4, 6, 16):  # a changed font must take another name
            text = str(name).replace("DejaVu Sans", FAMILY)
            name.string = text.replace("DejaVuSans", FAMILY.replace(" ", ""))
    font.save(Path(__file__).with_name(source.replace("Sans", "SansLatin")))
