#!/bin/sh
# Unpacks Debian 13's Bochs 3 into build/bochs, for Debian 12, whose own is too old. Installs nothing and needs no root.
# It gets its own C and C++ libraries, and borrows the rest from the older Bochs, which must be installed.
# Elsewhere, install a Bochs 3 that was built with its debugger, EVEX and AMX.
set -eu
folder="$(cd "$(dirname "$0")/../.." && pwd)/build/bochs"
"$(dirname "$0")/../support/unpack_trixie.sh" "$folder" bochs bochs-term libc6 libstdc++6 libltdl7
cd "$folder"

cat >bochs <<'END'
#!/bin/sh
usr="$(dirname "$0")/usr"
lib="$usr/lib/x86_64-linux-gnu"
LTDL_LIBRARY_PATH="$lib/bochs/plugins" exec "$lib/ld-linux-x86-64.so.2" --library-path "$lib" "$usr/bin/bochs-bin" "$@"
END
chmod +x bochs
