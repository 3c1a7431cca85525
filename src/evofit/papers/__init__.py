"""The experiments of the two papers that evofit is built on."""
