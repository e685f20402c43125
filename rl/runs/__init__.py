"""The run folder: how it is stored, analysed, monitored and reported."""
