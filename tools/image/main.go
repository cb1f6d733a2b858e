// Command image packs Linux builds of retryledger into an OCI archive, with no
// Docker daemon and no base image. The same binaries always give the same bytes.
package main

import (
	"errors"
	"flag"
	"fmt"
	"os"
)

func main() {
	version, output := flag.String("version", "", "the release that the binaries are of"), flag.String("o", "", "the archive to write")
	flag.Parse()
	if err := run(*version, *output, flag.Args()); err != nil {
		fmt.Fprintln(os.Stderr, "image:", err)
		os.Exit(1)
	}
}

func run(version, output string, binaries []string) error {
	if version == "" || output == "" || len(binaries) == 0 {
		return errors.New("usage: image -version VERSION -o ARCHIVE BINARY...; there is one binary for each architecture")
	}
	index, err := newIndex(version, binaries)
	if err != nil {
		return err
	}
	digest, err := index.Digest()
	if err != nil {
		return err
	}
	if err := writeArchive(output, version, index); err != nil {
		return err
	}
	fmt.Println("The image's digest is", digest)
	return nil
}
