# Written by `clsteer install`; `clsteer uninstall` removes it.
# Gives HIP and CUDA the stored rules. Whatever goes wrong, the login goes on without a word.
if status is-login
    # fish would report a command that is missing or killed, whatever is redirected.
    /bin/sh -c 'lines=$(/usr/local/bin/clsteer env --login --format fish) && printf "%s\n" "$lines"' </dev/null 2>/dev/null | source
end
