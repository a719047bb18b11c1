"""What every part needs: argument checks, dispatch, files and errors."""
