"""One module for each file format, and its record in `FORMATS`."""

from srforge.files.formats import bmp, jpeg, jpeg2000, netpbm, npy, png, tiff, webp

FORMATS = (
    png.PNG,
    jpeg.JPEG,
    tiff.TIFF,
    bmp.BMP,
    webp.WEBP,
    jpeg2000.JPEG2000,
    netpbm.NETPBM,
    npy.NPY,
)
