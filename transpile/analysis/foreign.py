"""Libraries that Dynamo cannot trace. NumPy is not among them: it traces most of that."""

PACKAGES = frozenset(
    {
        *("PIL", "cupy", "cv2", "faiss", "jax", "librosa", "matplotlib", "pandas", "pycocotools"),
        *("scipy", "skimage", "sklearn", "tensorflow"),
    }
)
C_MODULES = frozenset({"binascii", "bz2", "cffi", "ctypes", "hashlib", "lzma", "zlib"})
FOR_PEOPLE = frozenset({"PIL", "matplotlib", "pandas"})
"""Code that calls these reads files or makes reports."""
