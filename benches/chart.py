"""Draws the README's chart from the rows of a whole run."""

from html import escape
from pathlib import Path

from harness import Row

PATH = Path(__file__).parent.parent / "docs" / "chart.svg"
WIDTH, LABELS, BARS, PITCH = 760, 250, 300, 46


def draw(rows: list[Row]) -> None:
    """One pair of bars for each row with a headline. The slower of a pair has the full length."""
    rows = [row for row in rows if row.headline]
    height = PITCH * len(rows) + 44
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" role="img"'
        ' font-family="system-ui, sans-serif" font-size="13" fill="#24292f">',
        "<title>Time for each call, beside a peer</title>",
        f'<rect width="{WIDTH}" height="{height}" rx="6" fill="#fff"/>',
        '<text x="12" y="22" font-weight="bold">Time for each call. Shorter is better.</text>',
    ]
    for nth, row in enumerate(rows):
        top, theirs = 38 + nth * PITCH, row.theirs or row.ours
        parts.append(f'<text x="12" y="{top + 21}">{escape(row.headline)}</text>')
        bars = [("sluicegate", row.ours, "#0969da"), (row.peer, theirs, "#afb8c1")]
        for y, (name, time, colour) in zip((top, top + 18), bars, strict=True):
            length = max(BARS * time / max(row.ours, theirs), 1)
            label = escape(f"{name}: {row.shown(time)}")
            parts += [
                f'<rect x="{LABELS}" y="{y}" width="{length:.1f}" height="15" fill="{colour}"/>',
                f'<text x="{LABELS + length + 6:.1f}" y="{y + 12}">{label}</text>',
            ]
    PATH.write_text("\n".join([*parts, "</svg>\n"]), "utf-8")
