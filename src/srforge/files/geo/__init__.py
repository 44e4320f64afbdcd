"""What satellite and GIS files say of their pixels: units, masks and footprints."""
