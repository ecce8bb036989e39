#!/bin/sh
# Unpacks Debian 13's Bochs 3 into build/bochs, for Debian 12, whose own is too old. Installs nothing and needs no root.
# It gets its own C and C++ libraries, and borrows the rest from the older Bochs, which must be installed.
set -eu
folder="$(cd "$(dirname "$0")/../.." && pwd)/build/bochs"
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | head -n 1)
[ -n "$mirror" ] || { echo "Install Bochs 3, built with its debugger, EVEX and AMX." >&2; exit 1; }

rm -rf "$folder"
mkdir -p "$folder/apt/partial"
cd "$folder"
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror trixie main" >sources.list
get() {
  apt-get -qq -o Dir::Etc::SourceList="$folder/sources.list" -o Dir::Etc::SourceParts=- \
    -o Dir::State::Lists="$folder/apt" -o Dir::Cache="$folder/apt" "$@"
}
get update
get download bochs bochs-term libc6 libstdc++6 libltdl7
for package in *.deb; do dpkg-deb --extract "$package" .; done
rm -r apt sources.list ./*.deb

cat >bochs <<'END'
#!/bin/sh
usr="$(dirname "$0")/usr"
lib="$usr/lib/x86_64-linux-gnu"
LTDL_LIBRARY_PATH="$lib/bochs/plugins" exec "$lib/ld-linux-x86-64.so.2" --library-path "$lib" "$usr/bin/bochs-bin" "$@"
END
chmod +x bochs
