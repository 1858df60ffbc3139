"""The integer algorithms by which runtimes compute the operators."""
