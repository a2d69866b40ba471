"""`ce.monitor`, and the plots and report of a watched program."""
