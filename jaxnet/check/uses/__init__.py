"""The other ways in which a program uses a rule, each of which must give the same gradient."""
