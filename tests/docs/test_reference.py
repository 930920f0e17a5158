from tests.docs.reference import REFERENCE_PATH, format_docstring, render_reference


def test_reference_is_up_to_date():
    assert REFERENCE_PATH.read_text("utf-8") == render_reference(), "Run: python -m tests.docs.reference"


def test_format_docstring_keeps_only_summary_and_args():
    def resample_image():
        """Resample an image.

        See docs/guides/apply.md.

        Args:
            image: the input,
                on any grid.
            **options: other options.

        Returns:
            The output.
        """

    expected = "Resample an image. See [apply.md](../guides/apply.md). `image`: the input, on any grid. "
    assert format_docstring(resample_image) == expected + "`**options`: other options."
