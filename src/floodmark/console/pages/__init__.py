"""One module for each part of the console. A page gathers plain data for its template."""
