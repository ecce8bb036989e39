#!/bin/sh
# unpack_trixie.sh FOLDER PACKAGE... replaces the folder with these packages of Debian 13, from this machine's mirror.
set -eu
folder=$1
shift
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | head -n 1)
[ -n "$mirror" ] || { echo "This is not Debian. Install $1, at least as new as Debian 13's." >&2; exit 1; }

rm -rf "$folder"
mkdir -p "$folder/apt/partial"
cd "$folder"
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror trixie main" >sources.list
get() {
  apt-get -qq -o Dir::Etc::SourceList="$folder/sources.list" -o Dir::Etc::SourceParts=- \
    -o Dir::State::Lists="$folder/apt" -o Dir::Cache="$folder/apt" "$@"
}
get update
get download "$@"
for package in *.deb; do dpkg-deb --extract "$package" .; done
rm -r apt sources.list ./*.deb
