import jax
import numpy as np
from traffic import counting


def test_programs_waits_and_bytes_are_counted_once_each():
    @jax.jit
    def both(x):
        return x.sum(), x + 1

    with counting() as traffic:
        x = jax.device_put(np.ones(1000, np.float32))
        jax.device_get(both(x))
        assert float(both(jax.device_put(x))[0]) == 1000
        np.asarray(both(x)[1])
        np.asarray([1, 2])
    assert (traffic.programs, traffic.waits, traffic.arrays_fetched) == (1, 3, 4)
    assert traffic.bytes_sent == 4000
