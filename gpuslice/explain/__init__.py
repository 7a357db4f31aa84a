"""Why a pod is pending, and what would fit. The commands and the web page share this."""
