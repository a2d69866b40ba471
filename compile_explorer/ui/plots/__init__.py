"""An explorer's state as figures, sentences and a still picture."""
