"""Full-batch minimisation by L-BFGS."""
