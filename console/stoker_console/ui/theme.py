"""The palette, for the widgets that Textual draws itself."""

from textual.theme import Theme

from stoker_console.ui.drawing import palette

THEME = Theme(
    name="stoker",
    primary=palette.BRAND_COLOR,
    accent=palette.BRAND_COLOR,
    success=palette.GOOD_COLOR,
    warning=palette.WARNING_COLOR,
    error=palette.BAD_COLOR,
    foreground=palette.TEXT_COLOR,
    background=palette.BACKGROUND_COLOR,
    surface=palette.SURFACE_COLOR,
    panel=palette.RAISED_COLOR,
    variables={
        "footer-background": palette.BACKGROUND_COLOR,
        "footer-key-foreground": palette.BRAND_COLOR,
        "footer-description-foreground": palette.MUTED_COLOR,
    },
)
