"""Which JPEGs the hardware engine of NVIDIA's GPUs decodes. No image library tells this from a header.

By nvJPEG's manual (NVJPEG_BACKEND_HARDWARE): baseline, one scan, 1 or 3 channels, and neither 4:1:1 nor 4:1:0.
"""

_BASELINE_FRAME, _SCAN, _FILL = 0xC0, 0xDA, 0xFF
_SAMPLINGS = {b"\x11", b"\x22", b"\x11\x11\x11", b"\x21\x11\x11", b"\x12\x11\x11", b"\x22\x11\x11"}
"""Each channel's horizontal and vertical factor: grey in two spellings, 4:4:4, 4:2:2, 4:4:0 and 4:2:0."""


def suits_hardware(jpeg: bytes) -> bool:
    """Walk the segments up to the first scan. Searching for the markers would also find an EXIF thumbnail's."""
    place = 2
    sampling = b""
    end = len(jpeg) - 9
    while place < end and jpeg[place] == _FILL:
        marker = jpeg[place + 1]
        if marker == _SCAN:
            return sampling in _SAMPLINGS and jpeg[place + 4] == len(sampling)
        if marker == _BASELINE_FRAME:
            sampling = jpeg[place + 11 : place + 10 + 3 * jpeg[place + 9] : 3]
        place += 1 if marker == _FILL else 2 + 256 * jpeg[place + 2] + jpeg[place + 3]
    return False
