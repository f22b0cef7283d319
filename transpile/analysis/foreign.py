"""Libraries that Dynamo cannot trace. NumPy is not among them: it traces most of that."""

import re

PACKAGES = frozenset(
    {
        *("PIL", "cupy", "cv2", "faiss", "jax", "librosa", "matplotlib", "pandas", "pycocotools"),
        *("scipy", "skimage", "sklearn", "tensorflow"),
    }
)
SCIPY_FUNCTION = re.compile(
    r"scipy\.(cluster|fft|integrate|interpolate|linalg|ndimage|optimize|signal|spatial|special"
    r"|stats)\.[\w.]+"
)
"""The runtime can call these itself."""
C_MODULES = frozenset({"binascii", "bz2", "cffi", "ctypes", "hashlib", "lzma", "zlib"})
FOR_PEOPLE = frozenset({"PIL", "matplotlib", "pandas"})
"""Code that calls these reads files or makes reports."""
