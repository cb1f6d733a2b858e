package cli

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"time"
	"unicode/utf8"

	"github.com/spf13/cobra"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/textfile"
)

const (
	// maxPostInput is far over the server's limit, which says how long a post may be.
	maxPostInput = 1 << 20
	postTries    = 3
	postPause    = 200 * time.Millisecond
)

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
