"""An explorer's state as documents and figures."""
