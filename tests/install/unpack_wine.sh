#!/bin/sh
# Unpacks Debian 13's Wine 10 into build/wine, for Debian 12, whose own cannot import NumPy, tokenizers or llguidance.
# It installs nothing and needs no root.
set -eu
folder="$(cd "$(dirname "$0")/../.." && pwd)/build/wine"
"$(dirname "$0")/../support/unpack_trixie.sh" "$folder" \
  wine wine64 libwine libz-mingw-w64 libc6 libgcc-s1 libstdc++6 libunwind8 liblzma5 patchelf
cd "$folder"

# Wine starts itself again for each process, so its programs must name their own C library.
lib="$folder/usr/lib/x86_64-linux-gnu"
for program in wine64 wineserver64; do
  "$lib/ld-linux-x86-64.so.2" --library-path "$lib" usr/bin/patchelf \
    --set-interpreter "$lib/ld-linux-x86-64.so.2" --force-rpath --set-rpath "$lib" "usr/lib/wine/$program"
done
ln -sf wineserver64 usr/lib/wine/wineserver
ln -s . usr/share/wine/wine
# Wine loads a library from its own folder only if it has this mark, which Debian adds as it installs.
cp usr/x86_64-w64-mingw32/lib/zlib1.dll "$lib/wine/x86_64-windows"
printf 'Wine builtin DLL\0' | dd of="$lib/wine/x86_64-windows/zlib1.dll" bs=1 seek=64 conv=notrunc status=none
touch unpacked
