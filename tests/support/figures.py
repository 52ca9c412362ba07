"""Helpers for the tests of figures."""

import io

import matplotlib.pyplot as plt


def render_svg(figure):
    with plt.rc_context({"svg.fonttype": "none"}), io.StringIO() as buffer:
        figure.savefig(buffer, format="svg")
        return buffer.getvalue()
