"""One form for what is shown, and a renderer for each medium. It knows nothing of models or results."""
