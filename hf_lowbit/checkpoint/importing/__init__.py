"""Other tools' formats, in and out, and opening any model by name."""
