"""`moescope report`: one pass over a file gives a document, which is shown as text, JSON or HTML."""
