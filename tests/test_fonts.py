import warnings

import matplotlib
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager

from capo_jax import pages


def write_font(path, character):
    builder, pen = FontBuilder(1000), TTGlyphPen(None)
    pen.moveTo((0, 0))
    pen.lineTo((500, 700))
    pen.lineTo((900, 0))
    pen.closePath()
    builder.setupGlyphOrder([".notdef", "one"])
    builder.setupCharacterMap({ord(character): "one"})
    builder.setupGlyf(dict.fromkeys([".notdef", "one"], pen.glyph()))
    builder.setupHorizontalMetrics(dict.fromkeys([".notdef", "one"], (1000, 0)))
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    builder.setupNameTable({"familyName": "Synthetic", "styleName": "Regular"})
    builder.setupOS2()
    builder.setupPost()
    builder.save(path)
    return str(path)


@pytest.mark.parametrize(("name", "is_covered"), [("Zoë\n雾", True), ("雨", False), ("दिन", False)])
def test_a_name_gets_an_installed_font_or_advice(name, is_covered, tmp_path, monkeypatch, caplog):
    own = [font for font in font_manager.fontManager.ttflist if font.fname.startswith(matplotlib.get_data_path())]
    monkeypatch.setattr(font_manager.fontManager, "ttflist", own)
    font_manager.fontManager.addfont(write_font(tmp_path / "synthetic.ttf", "雾"))
    monkeypatch.setattr(pages, "_font_with", pages._font_with.__wrapped__)
    with pages.plotting(), warnings.catch_warnings(action="error"):
        figure, (axes,) = pages.panels(1)
        axes.barh([name, "Al"], [1, 2], label=name)
        pages.add_legend(figure)
        pages.render(figure)
        if is_covered:
            figure.savefig(tmp_path / "again.png")  # Here matplotlib would warn of a missing glyph.
    assert caplog.text.count("fonts-noto-cjk") == (not is_covered)
