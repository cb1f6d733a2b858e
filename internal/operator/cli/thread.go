package cli

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/spf13/cobra"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/operator/explain"
	"github.com/retryledger/retryledger/internal/protocol/textfile"
	"github.com/retryledger/retryledger/registry"
)

const (
	postsPageSize = 500
	// maxPostInput is far over the server's limit, which says how long a post may be.
	maxPostInput = 1 << 20
	postTries    = 3
	postPause    = 200 * time.Millisecond
)

func newThreadCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "thread",
		Short: "Read, add to, export and verify a workflow's thread",
		Long: "Each workflow has one thread. Every revision of a step posts itself there, and\n" +
			"people reply. Nothing is edited or deleted, and reading needs no token.",
	}
	server := addClientFlags(cmd)
	cmd.AddCommand(newThreadShowCommand(server), newThreadPostCommand(server), newThreadExportCommand(server), newThreadVerifyCommand(server))
	return cmd
}

func checkWorkflow(name string) error {
	if registry.CheckStep(name) == nil {
		return wrongCall("%s is a step; its thread is that of the workflow %s", name, registry.Workflow(name))
	}
	if err := registry.CheckName(name); err != nil {
		return wrongCall("the workflow %w", err)
	}
	return nil
}

// thread reads all of a workflow's posts.
func (c *client) thread(ctx context.Context, workflow string) ([]*pb.Post, error) {
	if err := checkWorkflow(workflow); err != nil {
		return nil, err
	}
	return collect(paged(func(token string) ([]*pb.Post, string, error) {
		resp, err := pb.NewThreadsClient(c).ListPosts(ctx, &pb.ListPostsRequest{Workflow: workflow, PageSize: postsPageSize, PageToken: token})
		return resp.GetPosts(), resp.GetNextPageToken(), err
	}))
}

// checkServersThread is the error to end with after a thread has been put out as it is.
func checkServersThread(posts []*pb.Post) error {
	if err := registry.VerifyThread(posts, nil); err != nil {
		return fmt.Errorf("the server's own thread is broken: %w", err)
	}
	return nil
}

func newThreadShowCommand(server *clientFlags) *cobra.Command {
	cmd := &cobra.Command{Use: "show WORKFLOW", Short: "Print a thread", Args: arguments("WORKFLOW")}
	asJSON := addJSONFlag(cmd)
	cmd.RunE = server.connected(func(cmd *cobra.Command, c *client, args []string) error {
		posts, err := c.thread(cmd.Context(), args[0])
		if err != nil {
			return err
		}
		err = printResult(cmd, *asJSON, &pb.ListPostsResponse{Posts: posts}, postsText(posts))
		return cmp.Or(err, checkServersThread(posts))
	})
	return cmd
}

// postsText sets all text behind a bar, so that none can pass for the start of another post.
func postsText(posts []*pb.Post) string {
	out, thread := new(strings.Builder), &explain.Thread{}
	for _, p := range posts {
		thread.Add(p)
	}
	for i, p := range posts {
		title := fmt.Sprintf("Post %d, %s", p.GetNumber(), explain.Time(p.GetTime().AsTime()))
		switch {
		case p.GetKind() == pb.PostKind_POST_KIND_REVISION:
			title += fmt.Sprintf(", revision %d of %s", p.GetRevision(), p.GetStep())
		case p.GetReplyTo() > 0:
			title += fmt.Sprintf(", in reply to post %d", p.GetReplyTo())
		}
		if i > 0 {
			fmt.Fprintln(out)
		}
		fmt.Fprintln(out, safe(title+", by "+cmp.Or(p.GetAuthor(), "an unnamed author")))
		switch sequel := thread.Sequel(p); {
		case sequel.InForce:
			fmt.Fprintln(out, "  In force.")
		case sequel.ReplacedBy > 0:
			fmt.Fprintf(out, "  Replaced: the rule in force is post %d.\n", sequel.ReplacedBy)
		case len(sequel.Corrections) > 0:
			fmt.Fprintf(out, "  Corrected by its author, last in post %d.\n", sequel.Corrections[len(sequel.Corrections)-1])
		}
		for line := range strings.SplitSeq(safeLines(p.GetText()), "\n") {
			// The first part of a line stands out from the rest of it.
			fmt.Fprintln(out, strings.TrimRight(strings.Replace(wrap(line, "  |   "), "  |   ", "  | ", 1), " "))
		}
	}
	return out.String()
}

func newThreadPostCommand(server *clientFlags) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "post WORKFLOW TEXT",
		Short: "Add a post to a thread",
		Long: "Add a post to a thread. With - as the TEXT it is read from standard input.\n" +
			"Anybody can read a post, and nobody can edit or delete it: keep secrets out.",
		Example: "  retryledger thread post checkout 'The mesh no longer retries Charge.'\n" +
			"  retryledger thread post checkout --reply-to 4 - < correction.txt",
		Args: arguments("WORKFLOW", "TEXT"),
	}
	author, asJSON := addByFlag(cmd), addJSONFlag(cmd)
	replyTo := cmd.Flags().Uint64("reply-to", 0, "the `NUMBER` of the post that it answers")
	cmd.RunE = server.connected(func(cmd *cobra.Command, c *client, args []string) error {
		if err := checkWorkflow(args[0]); err != nil {
			return err
		}
		text, err := readPost(cmd.InOrStdin(), args[1])
		if err != nil {
			return err
		}
		post, err := c.addPost(cmd.Context(), &pb.AddPostRequest{Workflow: args[0], Author: author(), Text: text, ReplyTo: *replyTo, Token: []byte(rand.Text())})
		if err != nil {
			return err
		}
		return printResult(cmd, *asJSON, post, fmt.Sprintf("Added post %d to the thread of %s, as %s.\n", post.GetNumber(), args[0], safe(post.GetAuthor())))
	})
	return cmd
}

func readPost(stdin io.Reader, text string) (string, error) {
	if text == "-" {
		data, err := io.ReadAll(io.LimitReader(stdin, maxPostInput+1))
		if len(data) > maxPostInput {
			return "", errors.New("the text is over 1 MiB, and far too long for a post")
		}
		if err == nil {
			text, err = textfile.Decode(data)
		}
		if err != nil {
			return "", err
		}
	}
	if !utf8.ValidString(text) {
		return "", errors.New("the text is not UTF-8")
	}
	return text, nil
}

// addPost repeats the request if its reply may have been lost. The token makes that safe.
func (c *client) addPost(ctx context.Context, req *pb.AddPostRequest) (*pb.Post, error) {
	for try := 1; ; try++ {
		resp, err := pb.NewThreadsClient(c).AddPost(ctx, req)
		switch code := status.Code(err); {
		case code == codes.Unavailable && try < postTries:
			time.Sleep(postPause)
		case code == codes.Unavailable, code == codes.DeadlineExceeded, code == codes.Canceled:
			return nil, fmt.Errorf("%w\nIf the request reached the server, the post may be stored: look at the thread before you post again", err)
		default:
			return resp.GetPost(), err
		}
	}
}
