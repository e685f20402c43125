"""Names for generated tasks."""

_PEOPLE = """
Anna Ben Carl Dana Eric Fred Grace Henry Ivan Jane Kate Leo Maria Nick Oscar Paul Rachel Sam Tom Victor Alice Bob
Chris David Emma Frank George Helen Jack Kevin Laura Mike Nancy Oliver Peter Ruth Sarah Tim Walter Amy Brian Clara
Daniel Emily Gary Harry James Karen Lucy Martin Noah Philip Robert Simon Susan Tony Adam Betty Diana Edward Hannah
Julia Linda Max
"""
PEOPLE = _PEOPLE.split()
