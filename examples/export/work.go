package main

import (
	"context"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"time"
)

// The work is pretended: each process leaves a file.
var (
	dir   = flag.String("dir", ".", "the `folder` for the files")
	takes = flag.Duration("takes", time.Minute, "how long the upload takes")
)

func snapshot(context.Context) error       { return create("snapshot") }
func deleteSnapshot(context.Context) error { return remove("snapshot") }
func deleteUpload(context.Context) error   { return remove("upload") }

func upload(ctx context.Context) error {
	if err := create("upload"); err != nil {
		return err
	}
	select {
	case <-time.After(*takes):
		return nil
	case <-ctx.Done():
		fmt.Println(context.Cause(ctx))
		return ctx.Err()
	}
}

func create(what string) error {
	fmt.Println("making the", what)
	return os.WriteFile(filepath.Join(*dir, "export."+what), nil, 0o600)
}

// remove copes with work that never began, as every undoing must.
func remove(what string) error {
	fmt.Println("deleting the", what)
	return os.RemoveAll(filepath.Join(*dir, "export."+what))
}
