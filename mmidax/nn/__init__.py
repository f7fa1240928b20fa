"""Networks, likelihoods and the geometry of the simplex, in pure JAX and Flax."""
