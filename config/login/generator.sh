#!/bin/sh
# Written by `clsteer install`; `clsteer uninstall` removes it.
# Gives HIP and CUDA the stored rules in the desktop and the user's services. It never fails.
exec 2>/dev/null
if lines=$(/usr/local/bin/clsteer env --login --format systemd) && [ -n "$lines" ]; then
    printf '%s\n' "$lines"
fi
