"""What the user should see although nothing is wrong, such as which files were read."""

import logging

NOTICE = 25
"""The logging level of a notice. The command line prints it on standard error, without the word "warning"."""

logging.addLevelName(NOTICE, "NOTICE")
