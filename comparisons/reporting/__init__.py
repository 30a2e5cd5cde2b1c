"""What a run has to show, and its forms: terminal tables and one offline HTML page."""
