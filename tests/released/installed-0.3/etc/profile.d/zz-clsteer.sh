# Written by `clsteer install`; `clsteer uninstall` removes it.
# Gives HIP and CUDA the stored rules. Whatever goes wrong, the login goes on without a word.
{
    # Some shells exit if one of the variables is read-only, so a subshell tries first.
    if clsteer_lines=$(/usr/local/bin/clsteer env --login </dev/null) && (eval "$clsteer_lines"); then
        eval "$clsteer_lines" || :
    fi
    unset clsteer_lines
} 2>/dev/null
