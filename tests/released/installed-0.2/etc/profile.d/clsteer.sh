# Written by `clsteer install --apis`; `clsteer uninstall` removes it.
case " ${HSA_TOOLS_LIB-} " in
*" "/usr/local/lib/clsteer/libclsteer.so" "*) ;;
*) export HSA_TOOLS_LIB="${HSA_TOOLS_LIB:+$HSA_TOOLS_LIB }"/usr/local/lib/clsteer/libclsteer.so ;;
esac
