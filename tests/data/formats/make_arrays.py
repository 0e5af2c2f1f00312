"""Writes the NumPy files in this folder. Every array holds 0 to 23 in the shape (2, 3, 4)."""

from pathlib import Path

import numpy as np

here = Path(__file__).parent
values = np.arange(24).reshape(2, 3, 4)
codes = ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"]
arrays = {
    f"{code}_{endian}_{order}": values.astype(sign + code, order=order)
    for code in codes
    for endian, sign in (("little", "<"), ("big", ">"))
    for order in "CF"
}
np.savez_compressed(here / "every_layout.npz", **arrays)
np.savez(here / "stored.npz", x=values.astype("f4"), label=np.array([-1, 1], "i1"), classes=["cat", "dog"])
np.save(here / "fortran.npy", values.astype(">f8", order="F"))
np.save(here / "objects.npy", np.array([[1], [2, 3]], dtype=object))
